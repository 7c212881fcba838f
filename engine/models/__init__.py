"""Networks, and the protocol through which search drives them."""
