//! Asks the scheduler for a share of the machine on which a criterion's sandbox will run.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::sandbox::{Backend, Machine};
use crate::trial::spec::TrialSpec;

/// A reserved share of a machine, which is free again when this value is dropped.
pub type Reserved = oneshot::Sender<()>;

pub struct RoomRequest {
    pub machine: Machine,
    pub spec: Arc<TrialSpec>,
    pub overcommit: f64,
    pub reply: oneshot::Sender<Reserved>,
}

pub struct Room {
    pub requests: mpsc::UnboundedSender<RoomRequest>,
    pub overcommit: f64,
}

impl Room {
    /// Waits until the task's CPUs and memory are free. Returns `None` if the backend's sandboxes share no machine.
    pub async fn reserve(&self, backend: &dyn Backend, spec: &Arc<TrialSpec>) -> Option<Reserved> {
        // Docker's machine is known only once the daemon has answered. If it does not, the criterion reports that.
        if backend.machine().is_none() {
            backend.check().await.ok()?;
        }
        let (reply, reserved) = oneshot::channel();
        let request =
            RoomRequest { machine: backend.machine()?, spec: spec.clone(), overcommit: self.overcommit, reply };
        self.requests.send(request).ok()?;
        reserved.await.ok()
    }
}
