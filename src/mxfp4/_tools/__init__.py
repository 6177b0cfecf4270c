"""The commands: benchmark, tuning, export and the rest. Nothing else imports them."""
