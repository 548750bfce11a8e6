//! Kubernetes: a standing cluster for one job, whose workers leave when the job ends.

mod kubectl;
mod manifests;
mod rollout;
pub mod yaml;

pub use manifests::{Claimed, DATA, Manifests, MemoryEstimate};
pub use rollout::{Rollout, is_deployed};

/// Where a job's cluster runs, and what its pods ask for.
pub struct Settings {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub image: String,
    pub workers: usize,
    /// Each worker's threads, and the CPUs that it asks for.
    pub threads: usize,
    /// What each worker asks for one of, if the job runs on GPUs.
    pub gpu_resource: Option<String>,
    /// The labels that the workers' nodes must have.
    pub node_selector: Vec<(String, String)>,
    /// Each pod's request and limit. Without it, the estimate is the request, and there is no limit.
    pub pod_memory: Option<String>,
    /// The size of the coordinator's volume.
    pub storage: String,
    pub storage_class: Option<String>,
    /// Further options of `croton coordinator`.
    pub coordinator_options: Vec<String>,
    /// Further options of `croton worker`.
    pub worker_options: Vec<String>,
}
