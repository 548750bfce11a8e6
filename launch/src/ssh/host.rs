//! Probing a host, and giving it a `croton` to run.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use croton_client::say;
use croton_graph::{Result, ensure, error};

use super::{
    Ssh,
    gpus::{self, HostGpu},
};
use crate::{
    DeviceChoice, INTERPRETER,
    shell::{ask, feed},
};

const RELEASE: &str = concat!("croton ", env!("CARGO_PKG_VERSION"));
/// Under a host's home. A copy is named by its hash, so builds with other custom ops stay apart.
const COPIES: &str = ".cache/croton-bin";
/// Separates a script's answer from what login scripts print.
const MARK: &str = "croton-answer";
/// Each script is one line, since csh takes no other. This one takes a copy's path.
const PROBE: &str = concat!(
    r#"uname -sm; nproc || echo 1; echo "$SSH_CONNECTION"; echo "$HOME"; "#,
    r#"if test -x "$HOME/$1"; then echo there; else echo missing; fi"#
);
/// Takes a path and a size. A copy that was cut short never gets its name.
const RECEIVE: &str = concat!(
    r#"mkdir -p "${1%/*}" && part=$(mktemp "$1.XXXXXX") && cat > "$part" && "#,
    r#"test $(wc -c < "$part") -eq "$2" && chmod 700 "$part" && mv -f "$part" "$1" || "#,
    r#"{ rm -f "$part"; exit 1; }"#
);

/// A host as the user names it.
#[derive(Clone)]
pub struct HostSpec {
    pub name: String,
    address: Option<IpAddr>,
}

impl FromStr for HostSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) = text
            .split_once('=')
            .map_or((text, None), |(a, b)| (a, Some(b)));
        // `ssh` may put the name into a ProxyCommand, which a shell runs.
        let is_plain = |letter: char| letter.is_alphanumeric() || "-_.@:%[]/+".contains(letter);
        if name.is_empty() || name.starts_with('-') || !name.chars().all(is_plain) {
            return Err("a host is a name or an address, as in gpu1 or ann@10.0.0.5".into());
        }
        let address = address.map(str::parse::<IpAddr>).transpose().ok();
        let address = address.filter(|address| !address.is_some_and(|ip| ip.is_unspecified()));
        let address = address.ok_or("after `=` comes an IP address, as in gpu1=10.0.0.5")?;
        Ok(Self {
            name: name.into(),
            address,
        })
    }
}

/// What hosts are to run.
pub(super) enum Binary {
    /// The path is under a host's home.
    Copy {
        bytes: Vec<u8>,
        path: String,
    },
    Installed(String),
}

impl Binary {
    pub fn choose(installed: Option<&str>) -> Result<Self> {
        // The Python package is no single file.
        if installed.is_some() || INTERPRETER.get().is_some() {
            return Ok(Self::Installed(installed.unwrap_or("croton").into()));
        }
        let bytes = std::env::current_exe().and_then(fs::read);
        let bytes = bytes.map_err(|cause| error!(Data, "cannot read this program: {cause}"))?;
        let path = format!("{COPIES}/{}/croton", &blake3::hash(&bytes).to_hex()[..16]);
        Ok(Self::Copy { bytes, path })
    }

    fn path(&self) -> &str {
        let (Self::Copy { path, .. } | Self::Installed(path)) = self;
        path
    }
}

#[derive(Debug)]
pub(super) struct Host {
    pub name: String,
    pub croton: String,
    /// Where other hosts reach it.
    pub address: IpAddr,
    pub cores: usize,
    /// Unless the job runs on the CPU.
    pub gpus: Vec<HostGpu>,
}

fn check_release(ssh: &Ssh, host: &str, croton: &str) -> Result<()> {
    let printed = ask(&mut ssh.command(host, None, &[croton, "--version"]))?;
    let found = printed.lines().last().unwrap_or_default();
    ensure!(found.ends_with(RELEASE), Unsupported, "it is {found:?}");
    Ok(())
}

impl Host {
    /// For a dry run.
    pub fn assumed(HostSpec { name, address }: &HostSpec, binary: &Binary) -> Self {
        let (name, croton) = (name.clone(), binary.path().into());
        let address = address.unwrap_or(Ipv4Addr::LOCALHOST.into());
        Self {
            name,
            croton,
            address,
            cores: 1,
            gpus: Vec::new(),
        }
    }

    pub fn prepare(ssh: &Ssh, spec: &HostSpec, binary: &Binary, on: DeviceChoice) -> Result<Self> {
        let name = &spec.name;
        let script = format!("echo {MARK}; {PROBE}");
        let printed =
            ask(&mut ssh.command(name, None, &["sh", "-c", &script, "sh", binary.path()]));
        let printed = printed.map_err(|error| {
            error!(
                Data,
                "{error}\n`ssh {name} true` must succeed, without asking anything"
            )
        })?;
        let answer = printed
            .rsplit_once(&format!("{MARK}\n"))
            .unwrap_or_default()
            .1;
        let [system, cores, connection, home, copy] = Vec::from_iter(answer.lines())[..] else {
            return Err(error!(
                Unsupported,
                "it runs no shell commands, but says {printed:?}"
            ));
        };
        let reached_at = connection
            .split_whitespace()
            .nth(2)
            .and_then(|text| text.parse().ok());
        let address = spec.address.or(reached_at).ok_or_else(|| {
            error!(
                Value,
                "it does not tell its own address; write it as {name}=ADDRESS"
            )
        })?;

        let croton = match binary {
            Binary::Installed(path) => {
                let remedy = "install it there, or give its path in --remote-croton";
                check_release(ssh, name, path).map_err(|error| {
                    error!(
                        Unsupported,
                        "`{path}` must be {RELEASE}, but {error}; {remedy}"
                    )
                })?;
                path.clone()
            }
            Binary::Copy { bytes, path } => {
                let path = format!("{home}/{path}");
                let copied =
                    install_copy(ssh, name, system, (copy != "there").then_some(bytes), &path);
                copied.map(|()| path).or_else(|error| {
                    check_release(ssh, name, "croton").map(|()| "croton".to_owned()).map_err(|_| {
                        error!(
                            Unsupported,
                            "a copy of this program cannot run there: {error}. Install {RELEASE} on \
                             its PATH, or give its path in --remote-croton"
                        )
                    })
                })?
            }
        };
        let mut list = ssh.command(name, None, &[&croton, "devices", "--json"]);
        let gpus = if on.first.is_cpu() {
            Vec::new()
        } else {
            gpus::usable(&ask(&mut list)?, on)?
        };
        let cores = cores.parse().unwrap_or(1).min(1024);
        Ok(Self {
            name: name.clone(),
            croton,
            address,
            cores,
            gpus,
        })
    }
}

/// Copies this program to `path`, if its bytes are given, and sees that it runs there.
fn install_copy(
    ssh: &Ssh,
    host: &str,
    system: &str,
    bytes: Option<&Vec<u8>>,
    path: &str,
) -> Result<()> {
    let uname = rustix::system::uname();
    let local = format!(
        "{} {}",
        uname.sysname().to_string_lossy(),
        uname.machine().to_string_lossy()
    );
    ensure!(
        system == local,
        Unsupported,
        "that is {system}, and this is {local}"
    );
    if let Some(bytes) = bytes {
        say(format_args!("copying croton to {host}"));
        let words = ["sh", "-c", RECEIVE, "sh", path, &bytes.len().to_string()];
        feed(&mut ssh.command(host, None, &words), &bytes[..])?;
    }
    check_release(ssh, host, path)
}
