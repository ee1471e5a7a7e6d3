"""What a guard serves over HTTP about itself: the console for people, the health routes for machines."""
