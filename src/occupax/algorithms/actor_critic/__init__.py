"""Methods that learn a critic."""
