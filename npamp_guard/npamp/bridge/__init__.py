"""The Bridge channel: its envelope, and one module for each carriage class. Bytes in, values out."""
