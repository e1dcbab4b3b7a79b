"""Internal: rollouts on Ray, their statistics, selection and gated promotion."""
