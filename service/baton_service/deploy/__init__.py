"""Ray Serve applications, and the launcher for one machine. Nothing else imports Ray."""
