//! The proxies of one node: waiting for them to serve or to stop, and removing what they leave.

use std::time::{Duration, Instant};

use super::checks::Checks;
use super::wait::{self, Seen, why_not_ready};
use super::{Run, daemon_set, pods, throwaway};
use crate::cluster::pod::Pod;
use crate::error::{Error, Result};
use crate::migrate::node::Proxy;
use crate::migrate::survey::KUBE_SYSTEM;

/// How long kube-proxy must have run, if its rules cannot be read.
const FIRST_SYNC: Duration = Duration::from_secs(5);

pub struct Proxies<'a> {
    pub run: &'a Run<'a>,
    pub node: &'a str,
}

impl Proxies<'_> {
    pub async fn is_any_ready(&self) -> Result<bool> {
        let mut pods = self.pods(Proxy::Sluice).await?;
        pods.extend(self.pods(Proxy::KubeProxy).await?);
        Ok(pods.iter().any(|pod| pod.ready))
    }

    pub async fn wait_until_serving(
        &self,
        proxy: Proxy,
        checks: Option<&mut Checks>,
    ) -> Result<()> {
        let what = proxy.to_string();
        match (proxy, checks) {
            // An agent is ready once it has written its table, and kube-proxy as soon as it runs.
            (Proxy::Sluice, _) => wait::until(&what, async || self.readiness(proxy).await).await,
            (Proxy::KubeProxy, Some(checks)) => {
                let awaited = checks.new_service(self.run).await?;
                let look = async || {
                    let readiness = self.readiness(proxy).await?;
                    let served = checks.kube_proxy_rules().await?.addresses;
                    let serves = awaited.iter().all(|address| served.contains(address));
                    Ok(readiness.and(wait::seen(serves, "it has not written its rules")))
                };
                wait::until(&what, look).await
            }
            (Proxy::KubeProxy, None) => {
                let mut last_unready = Instant::now();
                let look = async || {
                    let readiness = self.readiness(proxy).await?;
                    if readiness.is_err() {
                        last_unready = Instant::now();
                    }
                    let has_lasted = last_unready.elapsed() > FIRST_SYNC;
                    Ok(readiness.and(wait::seen(has_lasted, "it does not keep running")))
                };
                wait::until(&what, look).await
            }
        }
    }

    async fn readiness(&self, proxy: Proxy) -> Result<Seen<()>> {
        let Some(set) = self.run.survey.daemon_set(proxy) else {
            return Err(Error::Unanswerable(format!("{proxy} is not installed")));
        };
        let pods = self.pods(proxy).await?;
        // Beside one that is ending, an agent would be ready without having written.
        if pods.iter().any(|pod| pod.deleting) {
            return Ok(Err("an earlier pod is still ending".to_owned()));
        }
        match pods.iter().max_by_key(|pod| pod.ready) {
            None => Ok(Err("its DaemonSet has made no pod for the node".to_owned())),
            Some(pod) if pod.ready => Ok(Ok(())),
            Some(pod) => {
                let cluster = daemon_set::cluster_of(self.run, set);
                why_not_ready(&cluster, &proxy.to_string(), pod).await
            }
        }
    }

    pub async fn wait_until_gone(&self, proxy: Proxy) -> Result<()> {
        // An agent that cannot see kube-proxy's rules, as with legacy iptables, uses all of it.
        let template = self.run.survey.daemon_set(proxy).map(pods::template);
        let grace = template.and_then(|it| it["spec"]["terminationGracePeriodSeconds"].as_u64());
        let patience = wait::PATIENCE + Duration::from_secs(grace.unwrap_or(0));
        let look = async || {
            let pods = self.pods(proxy).await?;
            Ok(wait::seen(pods.is_empty(), "its pod is still there"))
        };
        wait::within(patience, &format!("{proxy} to stop"), look).await
    }

    pub async fn remove_rules(&self, proxy: Proxy, checks: &Checks) -> Result<()> {
        if proxy == Proxy::Sluice {
            return checks.remove_sluices_tables().await;
        }
        let rules = checks.kube_proxy_rules().await?;
        // Beside Calico the agent removes the rules, and leaves the table that Calico looks for.
        let log = match rules.needed_by_calico {
            true => String::new(),
            false => self.run_kube_proxys_cleanup(rules.in_ipvs_mode).await?,
        };
        // Its exit code says little: it fails for a mode that was never used, and skips one silently.
        let look = async || {
            let left = checks.kube_proxy_rules().await?.addresses.len();
            let instead = format!("they still serve {left} frontends{}", wait::last_line(&log));
            Ok(wait::seen(left == 0, &instead))
        };
        wait::until("kube-proxy's rules to go", look).await
    }

    async fn run_kube_proxys_cleanup(&self, in_ipvs_mode: bool) -> Result<String> {
        let pod = pods::kube_proxy_cleanup(self.run.kube_proxy(), self.node, in_ipvs_mode);
        let cluster = self.run.context.cluster.within(KUBE_SYSTEM);
        let name = self.run.throwaway.create_pod(&cluster, pod).await?;
        throwaway::log_at_the_end(&cluster, "kube-proxy --cleanup", &name).await
    }

    async fn pods(&self, proxy: Proxy) -> Result<Vec<Pod>> {
        daemon_set::pods_on(self.run, proxy, self.node).await
    }
}
