"""Body formats that several protocols use: JSON, event streams and content codings."""
