"""Rigs that run the product on real platforms. `install-tools` installs what they need."""
