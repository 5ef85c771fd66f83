"""Settings, rules, ops and targets, as data."""
