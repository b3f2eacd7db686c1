//! Writes renewed OIDC tokens into the kubeconfig, because the old refresh token may be spent.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::Issued;
use crate::bounded::Limits;
use crate::kubeconfig::format::AuthProvider;
use crate::yaml;

/// kubectl holds the lock only while it writes.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// As with kubectl, comments are lost.
pub fn tokens(provider: &AuthProvider, issued: &Issued, limits: Limits) -> Result<(), String> {
    let path = &provider.origin.0;
    if !path.is_file() {
        return Err("it is no regular file".to_owned());
    }
    let _lock = Lock::take(path).map_err(|error| format!("cannot create its .lock: {error}"))?;
    // It may have changed since it was loaded.
    let content = limits.read_file(path).map_err(|error| error.to_string())?;
    let mut kubeconfig: Value = yaml::read(&content)?;
    let config = config_of(&mut kubeconfig, provider).ok_or("its user has changed")?;
    config["id-token"] = Value::from(&*issued.token);
    config["refresh-token"] = Value::from(&*issued.refresh_token);
    let text = serde_saphyr::to_string(&kubeconfig).map_err(|_| "it cannot be written as YAML")?;
    // In place, so that its owner, its mode and any link to it stay.
    fs::write(path, text).map_err(|error| error.to_string())
}

fn config_of<'a>(kubeconfig: &'a mut Value, provider: &AuthProvider) -> Option<&'a mut Value> {
    let mut users = kubeconfig.get_mut("users")?.as_array_mut()?.iter_mut();
    let user = users.find(|entry| entry["name"].as_str().unwrap_or_default() == &*provider.user)?;
    let config = user.pointer_mut("/user/auth-provider/config")?;
    let is_same_issuer = config["idp-issuer-url"] == *provider.config.idp_issuer_url;
    is_same_issuer.then_some(config)
}

/// The file by which kubectl keeps other writers out.
struct Lock(PathBuf);

impl Lock {
    fn take(kubeconfig: &Path) -> io::Result<Self> {
        let path = kubeconfig.with_added_extension("lock");
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match File::create_new(&path) {
                Ok(_) => return Ok(Self(path)),
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => thread::sleep(Duration::from_millis(20)),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
