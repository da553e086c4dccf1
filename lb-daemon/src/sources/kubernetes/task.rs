//! The `kubernetes` thread: follows the API, plans, and writes back. It starts afresh after any
//! failure, and what it has published stands meanwhile.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use kube::Client;
use lb_core::cluster::{self, ClusterPlan, ClusterState};
use lb_core::status::KubernetesStatus;
use tokio::sync::{oneshot, watch};

use super::assigner::Assigner;
use super::cache::Cache;
use super::client::{RequestError, connect};
use super::events::Reporter;
use super::leases::{LeaseClient, LeaseNames};
use super::{ClusterView, Input};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(2);

pub struct Task {
    pub input: watch::Receiver<Input>,
    pub view: watch::Sender<Option<ClusterView>>,
    pub saved: watch::Sender<Option<Arc<ClusterState>>>,
    pub status: watch::Sender<KubernetesStatus>,
    /// `None` until the cluster has been listed, now or by an earlier daemon.
    pub state: Option<Arc<ClusterState>>,
    pub assigner: Assigner,
    /// The Lease by which peers find this balancer.
    pub announced: Option<(LeaseClient, IpAddr)>,
}

/// What lasts as long as one connection to the API.
struct Session {
    client: Client,
    leases: LeaseClient,
    reporter: Reporter,
}

impl Task {
    /// On `leave` it takes this balancer off its peers' lists, and answers.
    pub async fn run(mut self, leave: oneshot::Receiver<oneshot::Sender<()>>) {
        let done = tokio::select! {
            done = leave => done,
            never = self.follow() => never,
        };
        if let (Ok(_), Some((leases, address))) = (&done, &self.announced) {
            let _ = leases.withdraw(*address).await;
        }
    }

    async fn follow(&mut self) -> ! {
        let mut cache = Cache::new();
        let mut pause = FIRST_PAUSE;
        loop {
            // The file or the host may have changed.
            self.plan();
            let failure = self.serve(&mut cache).await;
            if cache.is_synced() {
                pause = FIRST_PAUSE;
            }
            cache.stop();
            self.assigner.forget_lease();
            let Some(failure) = failure else { continue };
            self.set_state("disconnected", failure);
            // Balancers that lost the API together do not all list at once.
            let spread = 0.5 + f64::from(lb_kernel::random::<u8>()) / 512.0;
            let _ = tokio::time::timeout(pause.mul_f64(spread), self.input.changed()).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Returns why the API is lost, or `None` if the file now names another.
    async fn serve(&mut self, cache: &mut Cache) -> Option<String> {
        let connection_of = |input: &Input| {
            input.file.kubernetes.as_ref().map(|it| (it.kubeconfig.clone(), it.class.clone()))
        };
        let (file, connection) = {
            let input = self.input.borrow();
            (input.file.clone(), connection_of(&input))
        };
        let Some(kubernetes) = &file.kubernetes else { return std::future::pending().await };
        let (client, url) = match connect(kubernetes).await {
            Ok(connection) => connection,
            Err(error) => return Some(format!("{error:#}")),
        };
        let leases = LeaseClient::new(&client, LeaseNames::new(kubernetes.class.as_ref()));
        if let Err(RequestError::Failed(cause)) = self.assigner.resume(&leases).await {
            return Some(format!("{cause} ({url})"));
        }
        cache.start(&client, &leases.names);
        let mut session = Session { reporter: Reporter::start(client.clone()), client, leases };
        let mut due = None;
        loop {
            let wake = due.unwrap_or_else(Instant::now);
            let mut change = tokio::select! {
                change = cache.changed() => Some(change),
                Ok(()) = self.input.changed() => None,
                () = tokio::time::sleep_until(wake.into()), if due.is_some() => None,
            };
            // One plan serves a whole burst.
            while let Some(outcome) = change {
                if let Err(failure) = outcome {
                    return Some(failure);
                }
                tokio::task::yield_now().await;
                change = cache.changed().now_or_never();
            }
            if connection_of(&self.input.borrow()) != connection {
                return None;
            }
            due = self.reconcile(cache, &mut session).await;
        }
    }

    /// Publishes what follows from the last complete state.
    fn plan(&mut self) -> Option<(ClusterPlan, Input)> {
        let input = self.input.borrow_and_update().clone();
        let state = self.state.clone().unwrap_or_default();
        let plan = cluster::plan(&input.file, &state, &self.assigner.claims(), &input.host)?;
        self.status.send_modify(|status| {
            let (state, reason) = (std::mem::take(&mut status.state), status.reason.clone());
            *status = KubernetesStatus { state, reason, ..plan.status.clone() };
            status.assigns_addresses = self.assigner.holds_lease();
        });
        if self.state.is_some() {
            let state = match plan.records == state.records {
                true => state,
                false => {
                    Arc::new(ClusterState { records: plan.records.clone(), ..(*state).clone() })
                }
            };
            self.state = Some(state.clone());
            let (file, config) = (input.file.clone(), plan.config.clone());
            self.view.send_if_modified(|view| {
                let is_same =
                    |old: &ClusterView| Arc::ptr_eq(&old.file, &file) && old.config == config;
                let is_news = !view.as_ref().is_some_and(is_same);
                *view = Some(ClusterView { file, config, state: state.clone() });
                is_news
            });
            self.saved.send_if_modified(|saved| saved.replace(state) != *saved);
        }
        Some((plan, input))
    }

    /// Returns when it must run again even if nothing changes.
    async fn reconcile(&mut self, cache: &mut Cache, session: &mut Session) -> Option<Instant> {
        if !cache.is_synced() {
            let file = self.input.borrow().file.clone();
            if self.view.borrow().as_ref().is_none_or(|view| !Arc::ptr_eq(&view.file, &file)) {
                self.plan();
            }
            return None;
        }
        let lease = cache.leases().find(|it| it.name == session.leases.names.assigner()).cloned();
        self.assigner.confirm(&session.leases, lease.as_ref()).await;
        let records = self.state.as_ref().map(|state| state.records.clone()).unwrap_or_default();
        self.state = Some(Arc::new(cache.state(records)));
        let started = Instant::now();
        let (plan, input) = self.plan()?;
        let cost = started.elapsed();

        let mut due = vec![session.reporter.warn(&plan.warnings, self.assigner.holds_lease())];
        if self.assigner.holds_lease() {
            let class = input.file.kubernetes.as_ref().and_then(|it| it.class.as_ref());
            let Session { client, leases, reporter } = session;
            let written = self.assigner.write(client, leases, class, &plan.updates).await;
            written.into_iter().filter(|it| it.assigns()).for_each(|it| reporter.assigned(it));
            due.push(self.assigner.next_write(&plan.updates));
        } else if let Some(time) = self.assigner.watch_holder(&plan.updates, lease.as_ref()) {
            due.push(Some(time));
            if time <= Instant::now() {
                self.assigner.take(&session.leases, lease.as_ref()).await;
                if self.assigner.holds_lease() {
                    tracing::info!("this balancer now assigns the cluster's addresses");
                    cache.list_services(&session.client);
                }
            }
        }
        let unannounced = self.announce(&input, &session.leases).await;
        due.push(unannounced.is_some().then(|| Instant::now() + RETRY));
        self.set_state("synced", self.assigner.failure().or(unannounced).unwrap_or_default());
        // Changes that never stop leave half of this thread's time, and the controller's, to spare.
        tokio::time::sleep_until((started + 2 * cost).into()).await;
        due.into_iter().flatten().min()
    }

    /// Keeps a Lease with this balancer's address while the file lists no peer. Returns any failure.
    async fn announce(&mut self, input: &Input, leases: &LeaseClient) -> Option<String> {
        let is_sought = input.file.sync.as_ref().is_some_and(|sync| sync.peers.is_empty());
        let address = input.host.sync_address().filter(|_| is_sought);
        if let Some((leases, old)) = self.announced.take_if(|(_, old)| Some(*old) != address) {
            let _ = leases.withdraw(old).await;
        }
        self.announced = Some((leases.clone(), address?));
        if self.state.as_ref()?.peers.contains(&address?) {
            return None;
        }
        match leases.announce(address?, &self.assigner.identity).await {
            Err(RequestError::Failed(cause)) => {
                Some(format!("cannot tell the peers this host's address: {cause}"))
            }
            Ok(()) | Err(RequestError::Outdated) => None,
        }
    }

    fn set_state(&self, state: &str, reason: String) {
        self.status.send_modify(|status| {
            if (state, &reason) != (&status.state, &status.reason) {
                match (state, &reason[..]) {
                    (_, "") => tracing::info!("following the cluster"),
                    ("synced", _) => tracing::warn!("{reason}"),
                    _ => tracing::warn!("serving the cluster's Services as last seen: {reason}"),
                }
            }
            (status.state, status.reason) = (state.into(), reason);
            status.assigns_addresses = self.assigner.holds_lease();
        });
    }
}
