//! The virtual machine.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::linux::Kernel;
use crate::packages::Packages;
use crate::process::announce;
use crate::tools::Tools;

const QEMU: &str = "qemu-system-x86_64";

/// A way to run the guest's code.
struct Engine {
    description: &'static str,
    options: [&'static str; 4],
    command_line: &'static str,
    time_limit: &'static str,
}

const KVM: Engine = Engine {
    description: "with KVM",
    options: ["-accel", "kvm", "-cpu", "host"],
    command_line: "",
    time_limit: "30m",
};

/// Emulation is about ten times slower. A guest that takes its processor for
/// one of 30 GHz has a clock that is as much slower, so the tests' deadlines hold.
///
/// The rest is for speed. Code that moves is translated again, vector instructions are
/// slow, and with a thread each, one processor spins while the other waits for a core.
const EMULATION: Engine = Engine {
    description: "in software emulation, which is slow",
    options: ["-accel", "tcg,thread=single", "-cpu", "Nehalem,rdrand=on"],
    command_line: "tsc=reliable tsc_early_khz=30000000 norandmaps",
    time_limit: "4h",
};

/// A kernel bug or a panic ends the machine, and so fails the run.
const COMMAND_LINE: &str = "console=ttyS0 quiet mitigations=off oops=panic panic=-1";

pub struct Machine<'a> {
    kernel: &'a Kernel,
    program: PathBuf,
    /// Where QEMU was unpacked, unless it is installed.
    root: Option<PathBuf>,
}

impl<'a> Machine<'a> {
    pub fn new(tools: &Tools, packages: &Packages, kernel: &'a Kernel) -> Result<Self> {
        let (program, root) = match tools.find(QEMU) {
            Some(program) => (program, None),
            None => {
                let root = packages.with_dependencies("qemu", &["qemu-system-x86"]);
                let root = root.context("cannot get QEMU; put qemu-system-x86_64 on PATH")?;
                (root.join("usr/bin").join(QEMU), Some(root))
            }
        };
        Ok(Self {
            kernel,
            program,
            root,
        })
    }

    /// Boots from `image`, shows the console, and fails unless the guest reports success.
    pub fn run(&self, image: &Path) -> Result<()> {
        let engine = match self.boots_with_kvm() {
            true => &KVM,
            false => &EMULATION,
        };
        let (how, limit) = (engine.description, engine.time_limit);
        announce("Booting", &format!("Linux {} {how}", self.kernel.release));
        let mut qemu = self.command(engine, limit);
        qemu.arg("-initrd").arg(image).stdout(Stdio::piped());
        let mut qemu = qemu.spawn().context("cannot start QEMU")?;
        let mut status = None;
        for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            match line.split_once("guest status: ") {
                Some((_, reported)) => status = Some(reported.to_owned()),
                None => println!("{line}"),
            }
        }
        let exit = qemu.wait()?;
        let Some(status) = status else {
            bail!("the guest crashed, or did not finish within {limit} (QEMU's {exit})");
        };
        ensure!(status == "0", "the guest failed with status {status}");
        Ok(())
    }

    /// Some virtual machines have a `/dev/kvm` that opens, and cannot run a stock kernel.
    /// One that boots gets as far as missing its root file system.
    fn boots_with_kvm(&self) -> bool {
        let trial = self.command(&KVM, "10s").output();
        trial.is_ok_and(|trial| String::from_utf8_lossy(&trial.stdout).contains("mount root fs"))
    }

    fn command(&self, engine: &Engine, limit: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", limit]).arg(&self.program);
        if let Some(root) = &self.root {
            let libraries = root.join("usr/lib/x86_64-linux-gnu");
            command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
            // Some packages still keep theirs outside `usr`.
            let mut path = libraries.into_os_string();
            path.extend([":".as_ref(), root.join("lib/x86_64-linux-gnu").as_os_str()]);
            command.env("LD_LIBRARY_PATH", path);
            for firmware in ["usr/share/qemu", "usr/share/seabios"] {
                command.arg("-L").arg(root.join(firmware));
            }
        }
        command
            .args(engine.options)
            .args(["-smp", "2", "-m", "3G", "-no-reboot"])
            .args(["-nodefaults", "-nic", "none", "-display", "none"])
            .args(["-serial", "stdio", "-append"])
            .arg(format!("{COMMAND_LINE} {}", engine.command_line))
            .arg("-kernel")
            .arg(&self.kernel.image)
            .stdin(Stdio::null());
        command
    }
}
