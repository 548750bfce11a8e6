//! The nodes of a running batch job. Each worker gets its own job step, since Slurm restarts no task
//! of a step.

use std::{collections::BTreeMap, env, io, net::IpAddr, process::Command, sync::Arc};

use croton_client::say;
use croton_device::DeviceId;
use croton_graph::{Gpu, Result, error};

use super::nodes::{gpus_by_node, hostnames};
use crate::{Fleet, ProcessLayout, RemoteCommand, Role, process::croton_command, shell::ask};

/// Prefixes of the variables that srun would take for options. They are meant for the whole job, or
/// for a step that the launching shell was in. Without them a step has all of its node's memory, and
/// its worker's output reaches the supervisor unchanged.
const NOT_FOR_A_STEP: [&str; 11] = [
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPU_BIND",
    "SLURM_GRES",
    "SLURM_LABELIO",
    "SLURM_MEM_PER_",
    "SLURM_NTASKS_PER_",
    "SLURM_STDOUTMODE",
    "SLURM_STEP_GRES",
    "SLURM_TRES_PER_TASK",
];

#[derive(Debug)]
struct Allocation {
    nodes: Vec<String>,
    /// Of each node that has any.
    gpus: BTreeMap<String, usize>,
    workers_per_node: usize,
    cpus_per_node: usize,
    threads: usize,
    /// Where other nodes reach this one, if there are any.
    address: Option<IpAddr>,
    croton: Vec<std::ffi::OsString>,
}

fn variable(name: &str) -> Result<String> {
    env::var(name).map_err(|_| error!(Value, "{name} is not set; give this script to sbatch"))
}

/// This node's address on the route to another. Its host name may resolve to loopback.
fn address_facing(node: &str) -> Result<IpAddr> {
    let shown = ask(Command::new("scontrol").args(["show", "node", node]))?;
    let far = shown
        .split_whitespace()
        .find_map(|field| field.strip_prefix("NodeAddr="));
    let far = far.unwrap_or(node);
    let far = if far.contains(':') {
        format!("[{far}]:1")
    } else {
        format!("{far}:1")
    };
    Ok(croton_worker::address_facing(&far)?.ip())
}

impl Allocation {
    fn find(workers_per_node: usize, threads: Option<usize>) -> Result<Self> {
        let (list, here) = (
            variable("SLURM_JOB_NODELIST")?,
            variable("SLURMD_NODENAME")?,
        );
        let nodes = hostnames(&list)?;
        let cpus = variable("SLURM_CPUS_PER_TASK")
            .ok()
            .and_then(|cpus| cpus.parse().ok());
        let cpus_per_node = cpus.unwrap_or(1);
        let other = nodes.iter().find(|node| **node != here);
        Ok(Self {
            threads: threads.unwrap_or((cpus_per_node / workers_per_node).max(1)),
            address: other.map(|node| address_facing(node)).transpose()?,
            croton: croton_command()?,
            gpus: gpus_by_node(&job_number()?)?,
            nodes,
            workers_per_node,
            cpus_per_node,
        })
    }

    /// Each worker's device, given the first node's. Slurm may share `--gpus` out unevenly.
    fn devices(&self, of_the_first: &[DeviceId]) -> Vec<DeviceId> {
        let on = |node| {
            let usable = self.gpus.get(node).copied().unwrap_or(usize::MAX);
            of_the_first
                .iter()
                .copied()
                .take(usable)
                .cycle()
                .take(self.workers_per_node)
        };
        self.nodes.iter().flat_map(on).collect()
    }
}

impl Fleet for Allocation {
    fn listen_options(&self) -> Vec<String> {
        let address = self.address.map(|ip| std::net::SocketAddr::new(ip, 0));
        address
            .iter()
            .map(|address| format!("--listen={address}"))
            .collect()
    }

    fn host(&self, worker: usize) -> &str {
        &self.nodes[worker / self.workers_per_node]
    }

    fn threads(&self, _: usize) -> usize {
        self.threads
    }

    /// The supervisor's node has workers too, so its local GPU gives the model.
    fn gpu(&self) -> Option<&Gpu> {
        None
    }

    fn remote_command(&self, worker: usize, arguments: Vec<String>) -> io::Result<RemoteCommand> {
        let (mut command, gpus) = (Command::new("srun"), self.gpus.get(self.host(worker)));
        // Steps that overlap may all be bound to the same CPUs, so each takes all of its node's.
        command
            .arg("--overlap")
            .arg(format!("--cpus-per-task={}", self.cpus_per_node))
            // A step that names no GPUs asks for the job's `--gpus`, all on its one node. Of
            // such a job, `--gres` and `--gpus-per-node` get no more than the average node has.
            .args(gpus.map(|count| format!("--gpus={count}")))
            .args([
                "--nodes=1",
                "--ntasks=1",
                "--no-kill",
                "--kill-on-bad-exit=0",
            ])
            .args(["--mpi=none", "--export=ALL", "--input=all"])
            .arg(format!("--nodelist={}", self.host(worker)))
            .arg(format!("--job-name={}", Role::Worker(worker)))
            .args(&self.croton)
            .args(arguments);
        for (name, _) in env::vars_os() {
            if NOT_FOR_A_STEP
                .iter()
                .any(|start| name.to_string_lossy().starts_with(start))
            {
                command.env_remove(name);
            }
        }
        Ok(RemoteCommand {
            command,
            tunnel: None,
        })
    }

    fn remedy(&self) -> &str {
        "Every node must see this program at the same path, and reach the job's first node"
    }
}

/// The number of the batch job that this process runs in.
pub fn job_number() -> Result<String> {
    variable("SLURM_JOB_ID")
}

/// Repeats one node's layout on each node of this batch job. Without `threads`, a node's workers
/// share its CPUs out.
pub fn deploy(per_node: ProcessLayout, threads: Option<usize>) -> Result<ProcessLayout> {
    let allocation = Allocation::find(per_node.workers, threads)?;
    let workers = allocation.nodes.len() * per_node.workers;
    say(format_args!(
        "starting {workers} workers on {}",
        allocation.nodes.join(", ")
    ));
    let devices = allocation.devices(&per_node.devices);
    Ok(ProcessLayout {
        workers,
        devices,
        fleet: Some(Arc::new(allocation)),
        ..per_node
    })
}
