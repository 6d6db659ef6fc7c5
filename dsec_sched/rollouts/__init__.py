"""Jobs and their trajectories. docs/rollouts.md says what is promised, and has the formats."""
