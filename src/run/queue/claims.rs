//! Lets a sandbox that belongs to no running trial, such as a criterion's, hold a share of a machine.

use super::Queue;
use super::machine::{Claim, Demand};
use crate::sandbox::Machine;

impl Queue {
    /// Reserves `demand` divided by `overcommit`, if the machine has room for it now.
    pub fn claim(&mut self, machine: &Machine, demand: Demand, overcommit: f64) -> Option<Claim> {
        let index = self.machine_index(machine);
        let pool = &mut self.machines[index];
        let claim = Claim { machine: index, resources: pool.reservation(demand, overcommit) };
        if !pool.has_room(claim.resources) {
            return None;
        }
        pool.reserve(claim.resources);
        self.claims.push(claim);
        Some(claim)
    }

    pub fn release_claim(&mut self, claim: Claim) {
        let position = self.claims.iter().position(|held| *held == claim).expect("a claim is released only once");
        self.claims.swap_remove(position);
        self.machines[claim.machine].release(claim.resources);
    }

    /// Returns a copy of the queue in which only trials use the machines.
    pub fn without_claims(&self) -> Self {
        let mut copy = self.clone();
        for claim in &self.claims {
            copy.release_claim(*claim);
        }
        copy
    }
}
