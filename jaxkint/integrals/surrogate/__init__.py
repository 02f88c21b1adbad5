"""A model of the integrand whose integral is known: a polynomial trend and a Gaussian process."""
