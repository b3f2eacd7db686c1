//! The conntrack sysctls and the OOM score, set once at start.

use std::path::Path;
use std::{fs, io};

use procfs::{FromReadSI, KernelStats};
use tracing::{info, warn};

use crate::config::{Config, Conntrack};
use crate::kernel::flows;

/// Applies the settings. A failure is a warning, since Services work without them.
pub fn apply(config: &Config) {
    // Conntrack's sysctls exist only once it is loaded. If it cannot be, they say so.
    // The probe walks the machine's whole conntrack table, so it is not made without need.
    if !Path::new("/proc/sys/net/netfilter/nf_conntrack_buckets").exists() {
        let _ = flows::Conntrack::probe();
    }
    apply_under(Path::new("/proc"), &config.conntrack, config.oom_score_adj);
}

/// kube-proxy's cap, which keeps the table's memory in bounds on a machine with many CPUs.
const MOST_SCALED: u64 = 1 << 20;

/// The `<name>` of `net.netfilter.nf_conntrack_<name>`, and its value.
type Sysctl = (&'static str, u64);

/// What the limits of the conntrack table, which all namespaces share, depend on.
#[derive(Clone, Copy, Debug)]
struct Machine {
    initial_namespace: bool,
    cpus: u64,
    buckets: u64,
}

fn apply_under(proc: &Path, settings: &Conntrack, oom_score_adj: i32) {
    if let Err(error) = set(&proc.join("self/oom_score_adj"), &oom_score_adj.to_string()) {
        warn!(%error, "cannot set the OOM score to {oom_score_adj}; lowering it needs CAP_SYS_RESOURCE");
    }
    let path = |name| proc.join(format!("sys/net/netfilter/nf_conntrack_{name}"));
    let mut sysctls = timeouts(settings);
    if settings.max_per_core > 0 {
        match Machine::read(&path("buckets"), &proc.join("stat")) {
            Ok(machine) => {
                if !machine.initial_namespace {
                    info!(
                        "leaving nf_conntrack_max alone: only the machine's own network namespace may set it"
                    );
                }
                sysctls.extend(limits(settings, machine));
            }
            Err(error) => warn!(%error, "cannot size the conntrack table; is nf_conntrack loaded?"),
        }
    }
    for (name, value) in sysctls {
        match set(&path(name), &value.to_string()) {
            Ok(true) => info!("set nf_conntrack_{name} to {value}"),
            Ok(false) => {}
            Err(error) => {
                warn!(%error, "cannot set nf_conntrack_{name} to {value}; run `sluice --init-only` with full privileges, or set it on the node")
            }
        }
    }
}

/// The settings that each network namespace has for itself.
fn timeouts(settings: &Conntrack) -> Vec<Sysctl> {
    [
        (
            "tcp_timeout_established",
            settings.tcp_established_timeout.0.as_secs(),
        ),
        (
            "tcp_timeout_close_wait",
            settings.tcp_close_wait_timeout.0.as_secs(),
        ),
        ("tcp_be_liberal", settings.tcp_be_liberal.into()),
        ("udp_timeout", settings.udp_timeout.0.as_secs()),
        (
            "udp_timeout_stream",
            settings.udp_stream_timeout.0.as_secs(),
        ),
    ]
    .into_iter()
    .filter(|(_, value)| *value > 0)
    .collect()
}

/// A node that is itself a container, as in kind, must not resize its host's table.
fn limits(settings: &Conntrack, machine: Machine) -> Vec<Sysctl> {
    if !machine.initial_namespace || settings.max_per_core == 0 {
        return Vec::new();
    }
    let scaled = u64::from(settings.max_per_core) * machine.cpus;
    let max = scaled.min(MOST_SCALED).max(settings.min.into());
    let mut sysctls = vec![("max", max)];
    if machine.buckets < max / 4 {
        sysctls.push(("buckets", max / 4));
    }
    sysctls
}

impl Machine {
    /// `nf_conntrack_buckets` is the module's `hashsize`. Unlike that file in
    /// `/sys`, the kernel makes it read-only outside the initial network namespace.
    fn read(buckets: &Path, stat: &Path) -> io::Result<Self> {
        // The table serves the whole machine, so a cgroup's share of the CPUs is no guide.
        let stat = KernelStats::from_file(stat, procfs::current_system_info());
        let cpus = stat.map_err(io::Error::other)?.cpu_time.len();
        Ok(Self {
            initial_namespace: !fs::metadata(buckets)?.permissions().readonly(),
            cpus: cpus.max(1) as u64,
            buckets: fs::read_to_string(buckets)?
                .trim()
                .parse()
                .map_err(io::Error::other)?,
        })
    }
}

/// Writes only a value that differs, so that no privilege is needed after `--init-only`.
fn set(path: &Path, value: &str) -> io::Result<bool> {
    let differs = fs::read_to_string(path)?.trim() != value;
    if differs {
        fs::write(path, value)?;
    }
    Ok(differs)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    use super::*;
    use crate::config::duration::GoDuration;

    #[test]
    fn the_table_is_sized_by_cpus_and_only_from_the_initial_namespace() {
        for (initial_namespace, max_per_core, cpus, buckets, expected) in [
            (true, 32768, 2, 65536, vec![("max", 131_072)]),
            (true, 32768, 8, 65536, vec![("max", 262_144)]),
            (
                true,
                32768,
                16,
                65536,
                vec![("max", 524_288), ("buckets", 131_072)],
            ),
            (true, 32768, 512, 262_144, vec![("max", 1_048_576)]),
            (true, 0, 16, 1024, vec![]),
            (false, 32768, 16, 1024, vec![]),
        ] {
            let settings = Conntrack {
                max_per_core,
                min: 131_072,
                ..Conntrack::default()
            };
            let machine = Machine {
                initial_namespace,
                cpus,
                buckets,
            };
            let planned = limits(&settings, machine);
            assert_eq!(planned, expected, "{max_per_core} per core on {machine:?}");
        }
    }

    #[test]
    fn the_floor_may_lie_above_the_cap() {
        let settings = Conntrack {
            max_per_core: 32768,
            min: 4_000_000,
            ..Conntrack::default()
        };
        let machine = Machine {
            initial_namespace: true,
            cpus: 512,
            buckets: 1_000_000,
        };
        assert_eq!(limits(&settings, machine), [("max", 4_000_000)]);
    }

    /// Applies settings to a stand-in for `/proc` that lacks `tcp_timeout_established`.
    fn values_after(buckets_mode: u32) -> [String; 6] {
        let proc = tempfile::tempdir().unwrap();
        let sysctl = |name| {
            proc.path()
                .join(format!("sys/net/netfilter/nf_conntrack_{name}"))
        };
        let files = [
            proc.path().join("self/oom_score_adj"),
            sysctl("max"),
            sysctl("buckets"),
            sysctl("tcp_be_liberal"),
            sysctl("udp_timeout"),
            sysctl("udp_timeout_stream"),
        ];
        for file in &files {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "7").unwrap();
        }
        fs::set_permissions(sysctl("buckets"), PermissionsExt::from_mode(buckets_mode)).unwrap();
        fs::write(
            proc.path().join("stat"),
            "cpu  3 3 3 3\ncpu0 1 1 1 1\ncpu1 1 1 1 1\ncpu2 1 1 1 1\nctxt 1\nbtime 1\nprocesses 1\n",
        )
        .unwrap();
        let settings = Conntrack {
            max_per_core: 400,
            tcp_established_timeout: GoDuration(Duration::from_secs(60)),
            tcp_be_liberal: true,
            udp_timeout: GoDuration(Duration::from_secs(45)),
            ..Conntrack::default()
        };
        apply_under(proc.path(), &settings, -999);
        files.map(|file| fs::read_to_string(file).unwrap())
    }

    #[test]
    fn a_failure_does_not_stop_the_other_settings() {
        assert_eq!(values_after(0o644), ["-999", "1200", "300", "1", "45", "7"]);
    }

    #[test]
    fn another_namespace_sets_only_its_own_values() {
        assert_eq!(values_after(0o444), ["-999", "7", "7", "1", "45", "7"]);
    }
}
