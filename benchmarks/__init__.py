"""Programs that measure looptrain. They are no part of the installed package."""
