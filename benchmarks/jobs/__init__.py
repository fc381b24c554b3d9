"""What is measured. Each job runs in a process of its own, and returns a dict of figures and arrays."""
