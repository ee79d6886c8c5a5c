"""Whether a model can be trusted: the checks, the gates on them, and the audit's page."""
