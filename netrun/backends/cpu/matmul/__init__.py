"""Matrix products on the CPU, which convolutions come down to as well."""
