"""Jobs of other systems, as configs and commands of ours. Nothing outside this package knows their keys."""
