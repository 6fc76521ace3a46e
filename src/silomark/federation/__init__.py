"""The coordinator and the site, which exchange only bytes."""
