"""The benchmark of route and Experts."""
