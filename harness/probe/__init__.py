"""The probe: `payload/` runs inside a user's server, and `installation` puts it there."""
