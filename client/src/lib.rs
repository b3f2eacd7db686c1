//! How the agent and the plugin reach an API server. They take what client-go takes.

pub mod api;
pub mod bounded;
mod caller;
pub mod connect;
pub mod credentials;
pub mod kubeconfig;
pub mod tls;
pub mod yaml;

pub use caller::Caller;
