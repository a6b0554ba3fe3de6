"""The user's own op, given as a plain forward function and the shapes of its inputs."""
