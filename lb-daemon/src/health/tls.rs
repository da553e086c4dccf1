//! TLS settings for probes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

type Loaded = (Option<SystemTime>, Arc<ClientConfig>);

/// One set of settings for each CA file, and one for none.
#[derive(Default)]
pub struct ClientConfigs(Mutex<HashMap<Option<PathBuf>, Loaded>>);

impl ClientConfigs {
    /// Follows a CA file as it is replaced, and keeps the last good one while it cannot be read.
    pub fn for_ca(&self, ca_file: Option<&Path>) -> Result<Arc<ClientConfig>, String> {
        let modified =
            ca_file.and_then(|path| path.metadata().and_then(|file| file.modified()).ok());
        let key = ca_file.map(PathBuf::from);
        let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = cache.get(&key).cloned();
        if let Some((_, settings)) = known.as_ref().filter(|(seen, _)| *seen == modified) {
            return Ok(settings.clone());
        }
        match build(ca_file) {
            Ok(settings) => {
                cache.insert(key, (modified, settings.clone()));
                Ok(settings)
            }
            Err(cause) => known.map(|(_, settings)| settings).ok_or(cause),
        }
    }
}

fn build(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>, String> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, and a probe sends nothing secret"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let schemes = provider.signature_verification_algorithms.supported_schemes();
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    let builder = match ca_file {
        Some(path) => builder.with_root_certificates(lb_config::load_ca(path)?),
        None => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(schemes)))
        }
    };
    let mut settings = builder.with_no_client_auth();
    // A resumed session would hide a certificate that has since expired.
    settings.resumption = Resumption::disabled();
    Ok(Arc::new(settings))
}

/// For `verify: false`. A probe sends nothing secret, and a new cluster's CA does not exist yet.
#[derive(Debug)]
struct AnyCertificate(Vec<SignatureScheme>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}

/// Says why a handshake failed, in terms of what to change.
pub fn explain(error: &std::io::Error) -> String {
    use rustls::CertificateError::{BadSignature, UnknownIssuer};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidMessage(_)) => {
            "the answer is not TLS; is the check's type or port wrong?".into()
        }
        Some(Error::InvalidCertificate(UnknownIssuer | BadSignature)) => {
            "the certificate is not from the CA in ca_file".into()
        }
        Some(Error::InvalidCertificate(fault)) => fault.to_string(),
        Some(Error::AlertReceived(alert)) => format!("the backend sent the alert {alert:?}"),
        Some(other) => other.to_string(),
        None => "the backend closed the connection".into(),
    }
}
