//! How the agent and the plugin reach an API server. They take what client-go takes.
