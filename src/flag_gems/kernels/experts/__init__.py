"""A mixture of experts. A token has k experts, and a pair is one token with one of those."""
