"""Any HTTP request, and what the other protocols share of it."""
