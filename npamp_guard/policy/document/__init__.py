"""From the text of a WARD.md to values that know their line. Nothing here knows what a rule means."""
