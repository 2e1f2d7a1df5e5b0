"""What is told of jobs from their records: comparisons, and the page. It loads no JAX."""
