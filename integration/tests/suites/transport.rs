//! The way to the API server: kubeconfigs, certificates, HTTP and proxies.

mod certificates;
mod clients;
mod connections;
mod kubeconfigs;
mod middlebox;
mod oidc;
mod pki;
mod proxies;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    let suites = [
        connections::tests(),
        certificates::tests(),
        kubeconfigs::tests(),
        oidc::tests(),
        proxies::tests(),
    ];
    suites.into_iter().flatten().collect()
}
