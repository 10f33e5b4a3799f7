package interop

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	"net"
	"testing"
	"time"
)

// PEM files: a fresh authority, and its certificate for 127.0.0.1 and localhost, good for either side.
type certificates struct {
	authority, certificate, key string
	pool                        *x509.CertPool
}

func newCertificates(t *testing.T) certificates {
	t.Helper()
	var issuerKey *ecdsa.PrivateKey
	issue := func(template, issuer *x509.Certificate) (*ecdsa.PrivateKey, string) {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		check(t, err)
		if issuerKey == nil {
			issuerKey = key
		}
		template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
		der, err := x509.CreateCertificate(rand.Reader, template, issuer, &key.PublicKey, issuerKey)
		check(t, err)
		return key, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	}
	root := &x509.Certificate{SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "authority"},
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	_, authority := issue(root, root)
	key, leaf := issue(&x509.Certificate{SerialNumber: big.NewInt(2), Subject: pkix.Name{CommonName: "leaf"},
		DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}, root)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM([]byte(authority))
	return certificates{writeFile(t, "ca.pem", authority), writeFile(t, "cert.pem", leaf),
		writeFile(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))), pool}
}
