"""Methods that plan on an empirical model."""
