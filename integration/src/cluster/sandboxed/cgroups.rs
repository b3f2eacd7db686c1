//! A subtree of cgroups for each node, which the node takes for the whole hierarchy.

use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use procfs::ProcessCGroup;
use procfs::process::{MountInfo, Process};

use crate::cluster::supervisor::PREFIX;
use crate::wait::wait_for;

/// Where a machine that has only cgroup v2 mounts it.
const UNIFIED: &str = "/sys/fs/cgroup";

struct Hierarchy {
    mount_point: PathBuf,
    kind: String,
    options: String,
    /// Where clusters get their subtrees.
    parent: PathBuf,
}

fn hierarchies() -> io::Result<Vec<Hierarchy>> {
    let process = Process::myself().map_err(io::Error::other)?;
    let memberships = process.cgroups().map_err(io::Error::other)?.0;
    let mounts = process.mountinfo().map_err(io::Error::other)?;
    let hierarchy = |mount| Hierarchy::of(mount, &memberships);
    Ok(mounts.into_iter().filter_map(hierarchy).collect())
}

impl Hierarchy {
    fn of(mount: MountInfo, memberships: &[ProcessCGroup]) -> Option<Self> {
        let is_mounted_here = |cgroup: &&ProcessCGroup| match cgroup.controllers.first() {
            None => mount.fs_type == "cgroup2",
            // A hierarchy without controllers is listed as `name=systemd`.
            Some(first) => mount.fs_type == "cgroup" && options(&mount).contains(first),
        };
        let own = memberships.iter().find(is_mounted_here)?;
        let mut parent = mount.mount_point.clone();
        // A v2 cgroup that has processes cannot pass controllers on, unless it is the root.
        if parent != Path::new(UNIFIED) {
            parent.push(own.pathname.trim_start_matches('/'));
        }
        Some(Self {
            parent,
            options: options(&mount).join(","),
            mount_point: mount.mount_point,
            kind: mount.fs_type,
        })
    }
}

/// The options with which a node can mount the hierarchy again.
fn options(mount: &MountInfo) -> Vec<String> {
    let options = mount.super_options.iter();
    // Only the machine's own cgroup namespace may name a release agent.
    let options = options.filter(|(name, _)| *name != "release_agent");
    let spell = |(name, value): (&String, &Option<String>)| match value {
        Some(value) => format!("{name}={value}"),
        None => name.clone(),
    };
    options.map(spell).collect()
}

/// Moves this process into a node's subtree, and hides the rest. It must have its own mounts.
pub fn confine(cluster: &str, node: &str) -> io::Result<()> {
    let hierarchies = hierarchies()?;
    for hierarchy in &hierarchies {
        let cluster = hierarchy.parent.join(cluster);
        create(&cluster)?;
        if hierarchy.mount_point == Path::new(UNIFIED) {
            delegate(&cluster)?;
        }
        join(&cluster.join(node))?;
    }
    unshare(CloneFlags::CLONE_NEWCGROUP)?;
    for hierarchy in &hierarchies {
        let (at, kind) = (&hierarchy.mount_point, Some(&*hierarchy.kind));
        umount2(at, MntFlags::MNT_DETACH)?;
        mount(kind, at, kind, MsFlags::empty(), Some(&*hierarchy.options))?;
        if at == Path::new(UNIFIED) {
            join(&at.join("system"))?;
            delegate(at)?;
        }
    }
    Ok(())
}

fn create(cgroup: &Path) -> io::Result<()> {
    fs::create_dir_all(cgroup)?;
    // A new v1 cpuset has no processors and no memory, and so takes no process.
    for name in ["cpuset.cpus", "cpuset.mems"] {
        if cgroup.join("tasks").exists() && cgroup.join(name).exists() {
            fs::write(cgroup.join(name), fs::read(cgroup.with_file_name(name))?)?;
        }
    }
    Ok(())
}

fn join(cgroup: &Path) -> io::Result<()> {
    create(cgroup)?;
    fs::write(cgroup.join("cgroup.procs"), "0")
}

fn delegate(cgroup: &Path) -> io::Result<()> {
    let controllers = fs::read_to_string(cgroup.join("cgroup.controllers"))?;
    let enable = |name| fs::write(cgroup.join("cgroup.subtree_control"), format!("+{name}"));
    controllers.split_whitespace().try_for_each(enable)
}

/// Removes a cluster's subtrees, and any whose supervisor died of SIGKILL.
pub fn remove(cluster: &str) {
    for hierarchy in hierarchies().expect("list the cgroup hierarchies") {
        for cgroup in children(&hierarchy.parent) {
            let name = cgroup.file_name().unwrap_or_default().to_string_lossy();
            let is_gone = |pid| !Path::new("/proc").join(pid).exists();
            if name == cluster {
                wait_for(&format!("{cgroup:?} to be empty"), || remove_tree(&cgroup));
            } else if name.strip_prefix(PREFIX).is_some_and(is_gone) {
                let _ = remove_tree(&cgroup);
            }
        }
    }
}

fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|p| p.is_dir())
}

/// The kernel refuses while a cgroup has a process.
fn remove_tree(cgroup: &Path) -> io::Result<()> {
    children(cgroup).try_for_each(|child| remove_tree(&child))?;
    fs::remove_dir(cgroup)
}
