"""Settings, rules, recipes, ops and targets, as data."""
