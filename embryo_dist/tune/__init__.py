"""Many runs on Ray Tune: sweeps and studies."""
