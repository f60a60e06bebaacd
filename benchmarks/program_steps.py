"""The steps that random programs are made of. Each is one expression, and spaces part them.

a and b are tensors, and d and e axes of a. k is 1 to 3, j is 1 or 2, and s is -3 to 3. B and C are booleans, and R
names a reduction. i holds indices from -2 to 1, and p indices 0 and 1.
"""

# What fxfix cures or lowers, for some arguments at least.
CURED = """
    a.amax(d,B) a.amin(d,B) a.min(d,B)[0] a.min(d,B)[1] a.max(d,B)[1] a.min() a.aminmax(dim=d)[0] a.argmax(d,B)
    a.argmin(keepdim=B) a.all(d) a.any((d,e)) a.var(d,correction=k-1) a.std(d,keepdim=B) torch.var_mean(a,d)[1]
    a.cumprod(d) a.prod(d,B) a.prod() a.cummax(d)[0] a.cummin(d)[1] a.logcumsumexp(d)
    a.sort(dim=d,descending=B,stable=True)[1] a.sort(d)[0] a.kthvalue(1,d)[0] a.median(d,B)[0] a.nanmedian(d)[0]
    a.median() a.mode(d)[0] a.roll(s,d) a.roll((s,k),(d,e)) a.roll(s) a.diagonal(s,d,e) torch.diag_embed(a,s)
    a.tril(s) a.flip(d) a.trunc() a.fmod(b) a.fmod(k) a.remainder(b) a.atan2(b) a.hypot(b) a.fmax(b) a.fmin(b)
    a.clamp_max(s) a.clamp_min(b) a.clamp(s,k) a.exp2() a.signbit() a.copysign(b) a^b a<<k a>>k a.angle() a.expm1()
    a.erfc() a.lgamma() a.digamma() a.i0() F.silu(a) F.mish(a) F.celu(a) F.softshrink(a) F.hardshrink(a) F.relu6(a)
    F.hardswish(a) F.elu(a) F.softplus(a) F.logsigmoid(a) F.glu(a,d) a.logsumexp(d) a.logaddexp(b) a.xlogy(b) a[i]
    a[...,i] a[i,...,i] a.index_select(d,p) a.index_put((i,),a[i]*2,B) a.index_put((i,i),a.new_ones(()),True)
    a.index_add(d,p,a.index_select(d,p)) a.index_fill(d,i,s) a.take(i) a.put(i,a.take(i),True)
    a.index_reduce(d,p,a.index_select(d,p.flip(0)),R,include_self=B)
    a.scatter_reduce(d,(a>0).long(),a,R,include_self=B) a.scatter_reduce(d,(a>0).long(),a,'sum',include_self=B)
    a.gather(d,(a>0).long()) a.masked_scatter(a>0,a.flip(d)) a.masked_fill(b>0,s)
    a.index_put((a>0,),a.new_full((),k),B) torch.where(a>b,a,b)
    torch.bucketize(a,torch.arange(-2,3,device=a.device),right=B) torch.histc(a,4,-2,2)
    torch.nonzero_static(a,size=k+2) a.unfold(d,k,j) F.pad(a,(s,k),value=s) F.pad(a,(k,j),'replicate')
    F.pad(a,(1,1),'reflect') F.pad(a,(1,0,1,1),'reflect') F.pad(a,(1,j,k,0),'replicate') F.pad(a,(1,1),'circular')
    a.repeat_interleave(k,d) a.repeat([j]*a.dim()) F.avg_pool1d(a,k,64,k//2,B,C) F.avg_pool2d(a,k,(j,70),k//2,B,C)
    F.avg_pool2d(a,k,j,k//2,B,C,300) F.avg_pool2d(a,k,j,k//2,B,C) F.avg_pool3d(a,(1,k,j),j,0,B,C)
    F.avg_pool1d(a,100,100,50,B,C) F.max_pool1d(a,k,j,k//2,1,B,True)[1] F.max_pool2d(a,k,j,k//2,2,B)
    F.max_pool2d(a,k,130,k//2,1,B) F.max_pool2d(a,k,j,k//2,1,B,True)[1] F.max_pool3d(a,(1,j,k),j,0,1,B)
    F.adaptive_max_pool2d(a,(k,j)) F.adaptive_avg_pool2d(a,(k,j)) F.adaptive_avg_pool1d(a,k+2)
    F.adaptive_avg_pool3d(a,(k,j,2)) F.interpolate(a,scale_factor=k*.7,mode='nearest')
    F.interpolate(a,size=k+2,mode='nearest-exact') F.interpolate(a,scale_factor=k*.7,mode='linear',align_corners=B)
    F.interpolate(a,size=k+2,mode='bilinear',align_corners=B,antialias=C)
    F.interpolate(a,scale_factor=k*.7,mode='bicubic',align_corners=B)
    F.conv1d(a,a.new_ones(2,a.shape[-2],k),stride=70,padding=j)
    F.conv1d(a,a.new_ones(2,a.shape[-2],2),dilation=260,padding=131)
    F.conv_transpose1d(a,a.new_ones(a.shape[-2],1,k),stride=65)
    F.conv2d(a,a.new_ones(2,a.shape[-3],k,j),stride=(1,64),padding=1) F.unfold(a,(k,j),padding=1) F.instance_norm(a)
    F.batch_norm(a,None,None,training=True) F.group_norm(a,1) F.layer_norm(a,a.shape[-1:]) F.normalize(a,dim=d)
    a.softmax(d) torch.cdist(a,b,p=k) F.scaled_dot_product_attention(a,a,a,is_causal=B) torch.fft.rfft(a,dim=d)
    torch.fft.irfft(a,n=k+3,dim=d) torch.fft.ifft(a,dim=d) torch.fft.fft2(a) torch.complex(a,b) a.conj() a.real
    a.imag a.abs() a@a.mT a.nansum(d) a.nan_to_num() a.count_nonzero(d) a.diff(dim=d)
"""

# Everyday arithmetic and casts.
PLAIN = """
    a+b a*b a-s a*.5 -a a/b a//k a>b a==b a.sum(d,B) a.cumsum(d) a.float() a.half() a.bfloat16() (a>0).long()
    a.bool() a.double() a.clone() torch.cat([a,b],d) a.maximum(b) a.relu() a.contiguous() a<s/2 a>=b a<=s*.3
    torch.sub(a,b,alpha=k) torch.stack([a,b],d) a.std() a.mean(d) a.floor() a%k
"""

# What leaves the graph, always or through fallback=.
CUTTING = """
    torch.linalg.matrix_exp(a[...,:2,:2].tanh()) torch.special.bessel_j0(a) torch.special.airy_ai(a)
    torch.linalg.qr(a)[1].abs() torch.linalg.det(a[...,:2,:2]) a.double()*2 a.sigmoid() a.sin()
"""

# Views.
VIEWS = """
    a.transpose(d,e) a.movedim(d,0) a[1:] a[...,::2] a.select(d,-1) a.unsqueeze(d) a.flatten() a.view(-1)
    a.narrow(d,0,1) a[None].expand(2,*a.shape) a.diagonal(0,d,e) a.unfold(d,2,2) a.squeeze() a.chunk(2,d)[-1]
    a.detach() a.mT a[...,1:] a.unbind(d)[0] a[:0] a.as_strided((2,),(1,)) a.view(torch.int32) torch.view_as_real(a)
    a[...,s:] a[s::2] a[:s]
"""

# Writes in place.
WRITES = """
    a.add_(k) a.mul_(2) a.copy_(b) a.zero_() a.fill_(s) a.clamp_max_(s) a.trunc_() a.fmod_(k) a.cumprod_(d)
    a.index_put_((i,),a.new_ones(()),B) a.masked_fill_(a>0,s) a.index_fill_(d,p,s) a.add_(b.sum().to(a.dtype))
    a.neg_() a.tril_() a.sin_() a.sigmoid_() a.fill_diagonal_(s) a.copy_(a.roll(1,d))
    a.index_add_(d,p,a.index_select(d,p))
"""

# Links for chains of views: transposes, reshapes, and steps that keep strides or that a compiler drops as idle.
LINKS = """
    a.transpose(d,e) a.mT a.movedim(d,0) a.permute(*range(a.dim())[::-1]) a.reshape(-1) a.reshape(-1,a.shape[d])
    a.reshape(a.shape[::-1]) a.flatten(e) a.unflatten(d,(1,-1)) a.view(a.shape) a*1 a+0 a*2 a.clone() a.contiguous()
    a[:] a.expand(a.shape) a.to(a.dtype,copy=True)
"""
