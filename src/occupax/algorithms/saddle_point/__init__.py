"""Saddle-point methods: `maxent` and `primal-dual`, as games between a policy and a reward."""
