"""Kernel sums behind one interface, `operator.kernel_operator`."""
