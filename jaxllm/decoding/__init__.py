"""Pure step functions and sampling."""
