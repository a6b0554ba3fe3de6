"""Linear layers. A block uses a `Projection`, and knows neither its method nor its adapter."""
