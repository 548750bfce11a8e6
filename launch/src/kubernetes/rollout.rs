//! Brings a job's objects to what its manifests say. Every step is idempotent, so the same command
//! starts, resumes and resizes a job.

use std::{thread::sleep, time::Duration};

use croton_client::{Contact, say};
use croton_graph::{Result, error};
use croton_proto::ClusterFile;
use serde_json::Value;

use super::{
    Settings,
    kubectl::Kubectl,
    manifests::{KINDS, Manifests, VERSION},
};
use crate::REFUSED;

const POLL: Duration = Duration::from_secs(1);
/// For a volume to be made, and an image to be pulled.
const START_TIMEOUT: &str = "--timeout=15m";

/// The conditions of a Kubernetes Job that will start no more pods.
const ENDED: [&str; 3] = ["Complete", "Failed", "FailureTarget"];

pub struct Rollout<'a> {
    manifests: &'a Manifests,
    kubectl: Kubectl,
    selector: String,
}

fn has_ended(job: &Value) -> bool {
    let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| {
        condition["status"] == "True" && ENDED.iter().any(|name| condition["type"] == *name)
    })
}

/// Whether an earlier launch left the objects of this name.
pub fn is_deployed(settings: &Settings, name: &str) -> Result<bool> {
    Ok(Kubectl::new(settings).cluster_file(name)?.is_some())
}

impl<'a> Rollout<'a> {
    pub fn new(manifests: &'a Manifests) -> Self {
        let (kubectl, selector) = (Kubectl::new(&manifests.settings), manifests.selector());
        Self {
            manifests,
            kubectl,
            selector: format!("-l{selector}"),
        }
    }

    fn removal(&self) -> [&str; 3] {
        ["delete", KINDS, &self.selector]
    }

    /// The command line that deletes all of the job's objects.
    pub fn remove_command(&self) -> String {
        self.kubectl.line(&self.removal())
    }

    /// The command line that deletes the workers.
    pub fn cancel_command(&self) -> String {
        self.kubectl
            .line(&["delete", "job", &self.manifests.workers_name()])
    }

    /// The command line that runs `croton` with these arguments in the coordinator's pod.
    pub fn exec_command(&self, arguments: &[&str]) -> String {
        let pod = self.manifests.coordinator_pod();
        self.kubectl
            .line(&[&["exec", &pod, "--", "croton"], arguments].concat())
    }

    fn where_to_look(&self) -> String {
        format!(
            "`{}` says why",
            self.kubectl.line(&["describe", "pods", &self.selector])
        )
    }

    /// Gives the cluster's secrets. An earlier launch's stay, since its pods hold them, unless
    /// `fresh` deletes all that it made.
    pub fn apply_coordinator(&self, fresh: bool) -> Result<ClusterFile> {
        let Self {
            manifests, kubectl, ..
        } = self;
        let mut objects = manifests.coordinator();
        if fresh {
            kubectl.ask(&self.removal())?;
        }
        let earlier = kubectl.cluster_file(&manifests.name)?;
        let cluster = earlier.map_or_else(|| manifests.new_cluster_file(), Ok)?;
        objects.insert(0, manifests.secret(&cluster)?);
        // What the cluster would refuse is found before any of it is made. An earlier launch's
        // workers may differ in what cannot be changed, so these are tried under another name.
        let mut workers = manifests.workers();
        workers["metadata"]["name"] = format!("{}-trial", manifests.name).into();
        kubectl.apply(objects.iter().chain([&workers]), &["--dry-run=server"])?;
        kubectl.apply(&objects, &[]).map(|()| cluster)
    }

    /// Waits for the coordinator, and forwards a port to it.
    pub fn connect(&self, cluster: ClusterFile) -> Result<Contact> {
        let pod = self.manifests.coordinator_pod();
        say(format_args!("waiting for the coordinator, pod {pod}"));
        let set = format!("statefulset/{}", self.manifests.name);
        let started = self
            .kubectl
            .ask(&["rollout", "status", &set, START_TIMEOUT]);
        started.map_err(|error| error!(Interrupted, "{error}; {}", self.where_to_look()))?;
        Ok(Contact::new(self.kubectl.forward(pod, cluster)?))
    }

    /// Leaves workers alone that are as they should be, unless they may be about to leave.
    pub fn apply_workers(&self, may_be_leaving: bool) -> Result<()> {
        let (name, wanted) = (self.manifests.workers_name(), self.manifests.workers());
        let found = self.kubectl.get("job", &name)?;
        let [old, new] = [&found, &wanted].map(|job| &job["metadata"]["annotations"][VERSION]);
        let is_over = has_ended(&found) || found["status"]["succeeded"].as_u64() > Some(0);
        if !found.is_null() && (old != new || is_over || may_be_leaving) {
            self.kubectl.ask(&["delete", "job", &name])?;
        }
        self.kubectl.apply([&wanted], &[])
    }

    /// Why the workers will do no work, if that is known.
    fn failure_of_workers(&self) -> Result<Option<String>> {
        let job = self.kubectl.get("job", &self.manifests.workers_name())?;
        if job.is_null() || has_ended(&job) {
            return Ok(Some(self.where_to_look()));
        }
        let uid = job["metadata"]["uid"].as_str().unwrap_or_default();
        let pods = self.kubectl.get(
            "pods",
            &format!("-lbatch.kubernetes.io/controller-uid={uid}"),
        )?;
        let statuses = pods["items"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|pod| {
                ["initContainerStatuses", "containerStatuses"].map(|kind| &pod["status"][kind][0])
            });
        let mut ends = statuses.map(|container| &container["state"]["terminated"]);
        let refusal = ends.find(|end| end["exitCode"] == REFUSED);
        let words = |end: &Value| end["message"].as_str().map(|words| words.trim().to_owned());
        Ok(refusal.map(|end| words(end).unwrap_or_else(|| self.where_to_look())))
    }

    /// Polls until there is an answer, or the workers have failed.
    pub fn wait_for<T>(&self, what: &str, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
        say(format_args!("waiting for {what}"));
        loop {
            let failed = self.failure_of_workers()?;
            if let Some(found) = poll() {
                return Ok(found);
            } else if let Some(why) = failed {
                return Err(error!(Interrupted, "the workers have failed; {why}"));
            }
            sleep(POLL);
        }
    }
}
