//! The listening socket.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::AsFd,
};

use anyhow::{Result, anyhow};
use nix::sys::socket::{setsockopt, sockopt::ReusePort};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

const BACKLOG: u32 = 128;

pub struct Listener {
    /// As the config has it, where the port may be 0.
    asked: SocketAddr,
    pub address: SocketAddr,
    pub socket: TcpListener,
}

impl Listener {
    /// Listens on `asked`, while `current` goes on listening. It needs a runtime's context.
    pub fn bind(asked: SocketAddr, current: Option<&Self>) -> Result<Self> {
        let socket = match current.filter(|current| current.address.port() == asked.port()) {
            Some(current) => current.listen_beside(asked),
            None => listen(asked, false),
        };
        let socket = socket.map_err(|error| anyhow!("cannot listen on {asked}: {}", cause(asked, &error)))?;
        Ok(Self { asked, address: socket.local_addr()?, socket })
    }

    /// Whether this is the socket that a config with that `listen` asks for.
    pub fn serves(&self, asked: SocketAddr) -> bool {
        asked == self.asked || asked == self.address
    }

    /// The connections that the kernel has completed, which closing the socket would reset.
    pub fn waiting(&self) -> io::Result<Vec<TcpStream>> {
        // Tokio's own `accept` would not ask the kernel until it has heard that there are some.
        let socket = std::net::TcpListener::from(self.socket.as_fd().try_clone_to_owned()?);
        let streams = socket.incoming().map_while(Result::ok).take(BACKLOG as usize + 1);
        streams
            .map(|stream| stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream)))
            .collect()
    }

    /// The kernel lets addresses overlap, as 127.0.0.1 and 0.0.0.0 do, only if both sockets have
    /// `SO_REUSEPORT` at that moment. Left on, it would let another process share the port.
    fn listen_beside(&self, asked: SocketAddr) -> io::Result<TcpListener> {
        setsockopt(&self.socket, ReusePort, &true)?;
        let socket = listen(asked, true);
        setsockopt(&self.socket, ReusePort, &false)?;
        let socket = socket?;
        setsockopt(&socket, ReusePort, &false)?;
        Ok(socket)
    }
}

fn listen(address: SocketAddr, share_port: bool) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(share_port)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn cause(address: SocketAddr, error: &io::Error) -> String {
    let port = address.port();
    match error.kind() {
        ErrorKind::AddrInUse => {
            format!("port {port} is in use; stop what holds it, or pick another with `listen` or --listen")
        }
        ErrorKind::PermissionDenied => {
            format!("port {port} needs CAP_NET_BIND_SERVICE; pick one above 1023 with `listen` or --listen")
        }
        ErrorKind::AddrNotAvailable => {
            "this machine has no such address; pick another with `listen` or --listen".into()
        }
        _ => error.to_string(),
    }
}
