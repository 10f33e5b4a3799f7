//! Hooks whose work another hook's programs do. Such a rider costs nothing, and has its carrier's coverage.

use std::sync::{Arc, Weak};

use super::{Budget, Budgeted, Hook, policy::Setting, watched::Watched};

type AnyHook = Watched<dyn Hook>;

/// A hook has at most one, and it ends with either hook.
pub(super) struct Ride {
    rider: Weak<AnyHook>,
    carrier: Weak<AnyHook>,
}

impl Budget {
    /// From now on `carrier` does the work of `rider`, which has no programs meanwhile.
    pub fn ride<R: Hook, C: Hook>(&self, rider: &Budgeted<R>, carrier: &Budgeted<C>) {
        let (own, other): (Arc<AnyHook>, Arc<AnyHook>) = (rider.0.clone(), carrier.0.clone());
        let mut rides = self.rides.lock();
        rides.retain(|ride| !ride.is_of(&own));
        rides.push(Ride { rider: Arc::downgrade(&own), carrier: Arc::downgrade(&other) });
        // This ends any cycle of its own.
        own.control.lock().demand.setting = Setting::EXACT;
        own.changed.notify_all();
        follow(&own, &other);
    }

    /// Lets `rider` stand alone again.
    pub fn alight<R: Hook>(&self, rider: &Budgeted<R>) {
        let (own, mut rides): (Arc<AnyHook>, _) = (rider.0.clone(), self.rides.lock());
        if let Some(index) = rides.iter().position(|ride| ride.is_of(&own)) {
            rides.swap_remove(index);
            show(&own, Setting::EXACT, None);
        }
    }

    pub(super) fn is_rider(&self, hook: &Arc<AnyHook>) -> bool {
        self.rides.lock().iter().any(|ride| ride.is_of(hook))
    }

    /// Gives each rider the coverage that its carrier has now.
    pub(super) fn follow_carriers(&self) {
        self.rides.lock().retain(|ride| {
            let both = ride.rider.upgrade().zip(ride.carrier.upgrade());
            both.map(|(rider, carrier)| follow(&rider, &carrier)).is_some()
        });
    }
}

impl Ride {
    fn is_of(&self, hook: &Arc<AnyHook>) -> bool {
        std::ptr::addr_eq(self.rider.as_ptr(), Arc::as_ptr(hook))
    }
}

fn follow(rider: &AnyHook, carrier: &AnyHook) {
    let control = carrier.control.lock();
    let (setting, failure) = (control.in_force, control.failure.clone());
    drop(control);
    show(rider, setting, failure);
}

fn show(rider: &AnyHook, setting: Setting, failure: Option<String>) {
    let mut control = rider.control.lock();
    (control.in_force, control.failure) = (setting, failure);
    control.was_limited |= setting != Setting::EXACT;
    rider.published.update(&control);
}
