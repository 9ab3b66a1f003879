"""The products that are not dense, each an `ir.operators.Operator`."""
