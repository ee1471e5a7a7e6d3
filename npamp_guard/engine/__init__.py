"""The one pipeline that both sides and every transport run: label, decide, wait, record."""
