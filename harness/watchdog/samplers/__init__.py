"""Progress and activity sources that any target can sample."""
