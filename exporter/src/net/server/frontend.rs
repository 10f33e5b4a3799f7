//! Starting the server, and changing its settings while it runs.

use std::{convert::Infallible, sync::Arc};

use anyhow::{Result, anyhow};
use tokio::{runtime::Handle, sync::watch, task::JoinHandle};

use super::{
    Server,
    connections::{self, Serving},
    listener::Listener,
};
use crate::{
    config::Config,
    net::{Node, report::Report, tls::Acceptor},
};

/// The running server. It stops when it is dropped.
pub struct Frontend {
    serving: watch::Sender<Serving>,
    task: JoinHandle<Infallible>,
}

/// The socket and the certificate of a config. Dropping it closes a socket that is new.
pub struct Change {
    listener: Arc<Listener>,
    tls: Option<Acceptor>,
}

impl Frontend {
    /// Checks the certificate and the secrets, and binds the address unless `current` has it already.
    pub fn prepare(current: Option<&Self>, config: &Config, runtime: &Handle) -> Result<Change> {
        let tls = config.server.tls.as_ref().map(Acceptor::new).transpose()?;
        for credential in config.server.credentials() {
            credential.read().map_err(|problem| anyhow!("server: {problem}"))?;
        }
        let _context = runtime.enter();
        let listener = match current.map(|current| current.serving.borrow().listener.clone()) {
            Some(listener) if listener.serves(config.listen) => listener,
            current => Arc::new(Listener::bind(config.listen, current.as_deref())?),
        };
        Ok(Change { listener, tls })
    }

    pub fn start(
        Change { listener, tls }: Change,
        config: &Config,
        node: Arc<dyn Node>,
        report: Arc<Report>,
        runtime: &Handle,
    ) -> Self {
        let server = Arc::new(Server::new(node, report, config, None));
        let first = Serving { server, listener, tls };
        let (serving, changes) = watch::channel(first.clone());
        let frontend = Self { serving, task: runtime.spawn(connections::serve(first, changes)) };
        frontend.announce();
        frontend
    }

    /// Requests in progress end under the settings that they began with.
    pub fn commit(&self, Change { listener, tls }: Change, config: &Config) {
        let server = Arc::new(self.serving.borrow().server.with_config(config));
        if self.serving.send_replace(Serving { server, listener, tls }).origin() != self.origin() {
            self.announce();
        }
    }

    /// Where the server is reached: `http://127.0.0.1:9947`.
    pub fn origin(&self) -> String {
        self.serving.borrow().origin()
    }

    fn announce(&self) {
        tracing::info!(target: "notice", "listening on {}", self.origin());
    }
}

impl Drop for Frontend {
    fn drop(&mut self) {
        self.task.abort();
    }
}
