"""Where 0.1.0 kept `fxfix.check`. Reports that it pickled name `fxfix.checking.result`."""
